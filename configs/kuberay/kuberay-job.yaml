# One training on a Ray cluster that lives as long as the job. It is checked offline and has not
# been launched on a cloud. It needs KubeRay 1.6 or later, and NVIDIA's driver 580 or later.
#
# 1. Build and push the Dockerfile beside this file. Fill in REGISTRY and BUCKET.
# 2. Make a service account named raysuite that may read and write the bucket: on EKS, by giving
#    it an IAM role.
# 3. Give the Kubernetes nodes root disks that exceed the pods' ephemeral-storage requests, or the
#    pods stay Pending: 700 GiB for the head, 500 GiB for GPU nodes and 300 GiB for CPU nodes.
#    An EKS node group has 20 GiB by default.
# 4. kubectl apply -f configs/kuberay/kuberay-job.yaml
#    kubectl logs -f job/raysuite-train

apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raysuite-train
spec:
  entrypoint: >-
    python -m raysuite train data.train=s3://BUCKET/reviews.parquet cluster.workers=8
    train.batch_size=512 --out s3://BUCKET/runs/reviews
  shutdownAfterJobFinishes: true
  activeDeadlineSeconds: 86400  # also ends a job whose pods stay Pending; raise it for longer runs
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # KubeRay generates the token and stores it in a Secret
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300  # keeps workers between the stages of a run
    headGroupSpec:
      serviceType: ClusterIP  # reach the dashboard with `kubectl port-forward`
      enableIngress: false
      rayStartParams:
        num-cpus: "0"  # reserve its CPUs and memory for the driver
        num-gpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          serviceAccountName: raysuite
          containers:
            - name: head
              image: &image REGISTRY/raysuite:ray-2.61.0
              env:
                # A CUDA image otherwise sees every GPU of the machine that it is scheduled on.
                - &no_gpus {name: NVIDIA_VISIBLE_DEVICES, value: void}
                # The node types that raysuite may wait for. Must match workerGroupSpecs below.
                - name: RAYSUITE_AUTOSCALING
                  value: |
                    available_node_types:
                      gpu: {max_workers: 16, resources: {CPU: 44, GPU: 4}}
                      cpu: {max_workers: 16, resources: {CPU: 30}}
              resources:
                requests: {cpu: "8", memory: 64Gi, ephemeral-storage: 500Gi}
                limits: {cpu: "8", memory: 64Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {num-cpus: "44", num-gpus: "4"}
        template:
          spec:
            serviceAccountName: raysuite
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                resources:  # a machine of 48 cores, less what Kubernetes needs
                  requests: {cpu: "44", memory: 160Gi, nvidia.com/gpu: "4", ephemeral-storage: 300Gi}
                  limits: {cpu: "44", memory: 160Gi, nvidia.com/gpu: "4"}
      - groupName: cpu  # for tokenization and TextFlint
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {num-cpus: "30", num-gpus: "0"}
        template:
          spec:
            serviceAccountName: raysuite
            containers:
              - name: worker
                image: *image
                env: [*no_gpus]
                resources:
                  requests: {cpu: "30", memory: 100Gi, ephemeral-storage: 150Gi}
                  limits: {cpu: "30", memory: 100Gi}
