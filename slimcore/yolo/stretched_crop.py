"""The random crop of a classifier with a rectangular input."""

from PIL import Image
from torchvision import transforms as tv


class RandomStretchedCrop(tv.RandomResizedCrop):
    """A random crop whose `ratio` is relative to the image's aspect ratio.

    Stock `predict` stretches the whole image to a rectangular input, so training must distort it alike.
    """

    def forward(self, image: Image.Image) -> Image.Image:
        ratio = [bound * image.width / image.height for bound in self.ratio]
        region = self.get_params(image, self.scale, ratio)
        return tv.functional.resized_crop(image, *region, self.size, self.interpolation)
