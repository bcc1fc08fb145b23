# Two nodes as an indexed Job. It needs Kubernetes 1.29 or later, and a ReadWriteMany claim named train-data.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # pod 0 must have its name before it is ready
  selector:
    batch.kubernetes.io/job-name: train
  ports:
    - name: rendezvous
      port: 29400
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  podReplacementPolicy: Failed  # not while the old pod is still saving
  backoffLimitPerIndex: 10  # for what no rule below covers: an unhealthy node, or a killed launcher
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      - action: Ignore  # evicted or preempted
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: Ignore  # drained, stopped, or lost pod 0: a new pod resumes
        onExitCodes:
          containerName: train
          operator: In
          values: [69, 75]
      - action: FailJob  # out of restarts, bad configuration, or hopeless
        onExitCodes:
          containerName: train
          operator: In
          values: [1, 2, 93]
  template:
    spec:
      subdomain: train
      restartPolicy: Never  # the launcher restarts ranks
      terminationGracePeriodSeconds: 600  # more than --shutdown-timeout
      securityContext:
        fsGroup: 1000
      containers:
        - name: train
          image: ft-train
          workingDir: /work
          command: [ft_launcher]
          args:
            - --nnodes=2
            - --nproc-per-node=8
            - --rdzv-backend=c10d
            - --rdzv-endpoint=train-0.train:29400
            - --rdzv-id=$(JOB_UID)  # a replaced pod goes on with this Job, and a new Job starts anew
            - --rdzv-conf=run_once=1  # a pod that comes after the end exits 0 at once
            - --local-addr=$(POD_IP)
            - --ft-health-port-host=$(POD_IP)
            - --shutdown-timeout=570
            # A script with no Run, adapter or heartbeats runs once. If it resumes by itself, add --max-restarts=10.
            - /app/train.py
          env:
            - name: JOB_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: JOB_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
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
            requests:
              cpu: 64
              memory: 512Gi
            limits:
              memory: 512Gi  # including the snapshots in /dev/shm
              nvidia.com/gpu: 8
          volumeMounts:
            - name: data
              mountPath: /data
            - name: data  # the Job's own folder, so that no two Jobs write to one `checkpoints`
              mountPath: /work
              subPathExpr: $(JOB_NAME)
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: train-data
        - name: shm  # a container's own has 64 MB: too little for snapshots, NCCL or a loader's workers
          emptyDir:
            medium: Memory
