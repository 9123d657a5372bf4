# A cluster for `ray up`, whose GPU workers scale up from zero. Set your registry, AMI, subnet, security group and
# instance profile. The group should admit only its own members, and SSH from your network.
#
# Run the sweep with --set 'resources={cpus: 16, gpus: 1, parallel: 8}'.
cluster_name: slimsweep
max_workers: 8
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/slimsweep
  container_name: slimsweep
  run_options:
    - --env RAY_AUTH_MODE=token
    - --env RAY_AUTH_TOKEN_PATH=/tmp/ray_token
    - --ulimit nofile=65536:65536 # Ray opens connections to every worker process.
  worker_run_options: [--env NVIDIA_VISIBLE_DEVICES=all] # Ray passes --runtime=nvidia, which selects no GPU.
# These run on each host before it pulls the image. REGISTRY is ACCOUNT.dkr.ecr.REGION.amazonaws.com.
initialization_commands:
  - aws ecr get-login-password --region us-east-1 | docker login --username AWS --password-stdin REGISTRY
file_mounts:
  /tmp/ray_token: ~/.ray/auth_token # From `ray get-auth-token --generate`.

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # The driver runs here, and measures latency unless the target is remote.
    node_config:
      <<: &network
        ImageId: AMI # With Docker, the AWS CLI, NVIDIA's container toolkit and a current driver.
        SubnetIds: [SUBNET]
        SecurityGroupIds: [SECURITY_GROUP]
        IamInstanceProfile: {Name: PROFILE} # Needs bucket and ECR access, and on the head permission to start instances.
        BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
      InstanceType: m7i.xlarge
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16, GPU: 1}
    node_config:
      <<: *network
      InstanceType: g6.4xlarge

setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
