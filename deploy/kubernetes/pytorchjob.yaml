# Two to four nodes under Kubeflow's training operator (v1). It needs a ReadWriteMany claim named train-data.
# The operator passes elasticPolicy and nprocPerNode on as PET_* variables, which the launcher reads as torchrun does.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  nprocPerNode: "8"
  elasticPolicy:
    rdzvBackend: c10d
    rdzvId: train  # the run id. A replaced pod goes on with its unfinished job
    rdzvPort: 23456
    rdzvConf:
      - key: last_call_timeout  # a pod that comes later is taken in with no work lost
        value: "5"
    minReplicas: 2
    maxReplicas: 4
    # A script with no Run, adapter or heartbeats runs once. If it resumes by itself, add maxRestarts: 10.
  runPolicy:
    backoffLimit: 20
  pytorchReplicaSpecs:
    Worker:
      replicas: 4
      restartPolicy: OnFailure  # under ExitCode, 75 would fail the job
      template:
        spec:
          terminationGracePeriodSeconds: 120  # more than --shutdown-timeout
          securityContext:
            fsGroup: 1000
          containers:
            - name: pytorch
              image: ft-train
              workingDir: /data
              command: [ft_launcher]
              args:
                - --local-addr=$(POD_IP)
                - --ft-health-port-host=$(POD_IP)
                - --shutdown-timeout=100
                - /app/train.py
              env:
                - name: POD_IP
                  valueFrom:
                    fieldRef:
                      fieldPath: status.podIP
                - name: TORCHELASTIC_HEALTH_CHECK_PORT
                  value: "29401"
              livenessProbe:
                httpGet:
                  port: 29401
                initialDelaySeconds: 60
                periodSeconds: 20
                timeoutSeconds: 10
                failureThreshold: 6
              resources:
                limits:
                  nvidia.com/gpu: 8
              volumeMounts:
                - name: data
                  mountPath: /data
                - name: shm
                  mountPath: /dev/shm
          volumes:
            - name: data
              persistentVolumeClaim:
                claimName: train-data
            - name: shm  # a container's own has 64 MB: too little for snapshots, NCCL or a loader's workers
              emptyDir:
                medium: Memory
