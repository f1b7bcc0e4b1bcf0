# An autoscaling Ray cluster on AWS. It is validated offline and has not been launched on a cloud.
#
# 1. `pip install boto3`, and log in to AWS. Choose the region and zone, and fill in ImageId.
# 2. Make two instance profiles. raysuite-worker reads and writes your bucket. raysuite-head does
#    too, describes, runs, tags and terminates EC2 instances, and has iam:PassRole for the workers.
# 3. From the root of the checkout:
#
#      ray up cluster.yaml
#      ray dashboard cluster.yaml    # keep it running: it is the SSH tunnel to the Jobs API
#      raysuite submit --address http://127.0.0.1:8265 -- train \
#        data.train=s3://BUCKET/reviews.parquet cluster.workers=8 train.batch_size=512 \
#        --out s3://BUCKET/runs/reviews
#      ray down cluster.yaml

cluster_name: raysuite
max_workers: 32  # the sum over the node types, so that each can reach its own limit
idle_timeout_minutes: 15  # a new node spends minutes installing, so keep it between jobs

# `ray up` sends your ~/.ray/auth_token to the head, creating it if needed. The head forwards it.
auth_mode: token

# The security group that Ray creates allows SSH, and other traffic only between cluster nodes.
provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a  # one zone: gradients that cross zones are slower, and billed
  cache_stopped_nodes: false  # stopped nodes would keep their disks, with your data

auth:
  ssh_user: ubuntu

docker:
  # DeepSpeed compiles its operators with this image's nvcc, whose CUDA must be torch's: 13.
  # All nodes share it, so that they get the same WordNet and TextFlint gives the same results.
  image: rayproject/ray:2.61.0-py314-cu130
  container_name: raysuite
  run_options:
    - --ulimit nofile=65536:65536
    - --env CUDA_HOME=/usr/local/cuda
    - --env RAY_USAGE_STATS_ENABLED=0

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # reserve its CPUs and memory for the driver
    node_config:
      InstanceType: r6i.4xlarge  # 16 cores, 128 GiB
      # It needs Docker and NVIDIA's driver 580 or later. Ray's default is too old. To find one:
      #   aws ssm get-parameter --region us-east-1 --name \
      #     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: &machine_image AMI_ID
      IamInstanceProfile: {Name: raysuite-head}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 1000, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 48, GPU: 4}
    docker:
      worker_run_options: [--gpus all]
    node_config:
      InstanceType: g6e.12xlarge  # four L40S
      ImageId: *machine_image
      IamInstanceProfile: {Name: raysuite-worker}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3, Encrypted: true}
  cpu:  # for tokenization and TextFlint
    min_workers: 0
    max_workers: 16
    resources: {CPU: 32}
    node_config:
      InstanceType: m6i.8xlarge
      ImageId: *machine_image
      IamInstanceProfile: {Name: raysuite-worker}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true}

# Every node gets a copy, so keep data and secrets out of the checkout.
file_mounts:
  ~/checkout: .
rsync_exclude: [.venv, runs, .git, build]
rsync_filter: [.gitignore]

# These also run on each node that the autoscaler adds. spaCy and its pipeline are pinned because
# robustness tests refuse a node whose TextFlint differs from the head's.
setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -y -qq wordnet-base
  # Install from a copy, because pip writes build files into the source directory.
  - >-
    cd "$(mktemp -d)" && cp -r ~/checkout/. . &&
    pip install --quiet --constraint requirements.lock '.[parse]'
  - python -m spacy download en_core_web_sm-3.8.0 --direct
  - raysuite setup

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
