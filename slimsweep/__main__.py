from slimsweep.cli import main

main()
