# A sweep as a KubeRay job. Its GPU workers scale up from zero, and the cluster is deleted when the sweep ends.
# Set your image, bucket and tracking server, and create the secret as docs/cluster.md shows.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: slimsweep
spec:
  entrypoint: >-
    slimsweep run --model s3://BUCKET/best.pt --data s3://BUCKET/data/data.yaml --out s3://BUCKET/runs/first
    --set tracking.uri=http://mlflow:5000 --set resources.cpus=15 --set resources.gpus=1 --set resources.parallel=8
  backoffLimit: 2 # The same command resumes the sweep.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 120}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"} # The driver runs here, and measures latency unless the target is remote.
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: &image REGISTRY/slimsweep
              envFrom: &secret [{secretRef: {name: slimsweep}}]
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: worker
                image: *image
                envFrom: *secret
                resources:
                  limits: {cpu: "15", memory: 56Gi, nvidia.com/gpu: "1"}
