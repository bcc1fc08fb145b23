# Two nodes under Kubeflow Trainer. Apply training-runtime.yaml first.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef:
    kind: TrainingRuntime
    name: ft-launcher
  trainer:
    image: ft-train
    # These follow the runtime's command, which is the launcher. A `command` here would replace it.
    # A script with no Run, adapter or heartbeats runs once. If it resumes by itself, put --max-restarts=10 before it.
    args: [/app/train.py]
    numNodes: 2
    numProcPerNode: 8
    resourcesPerNode:
      requests:
        cpu: "64"
        memory: 512Gi
      limits:
        memory: 512Gi  # including the snapshots in /dev/shm
        nvidia.com/gpu: "8"
