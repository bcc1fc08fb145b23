# Runs a TrainJob under ft_launcher. It needs Kubeflow Trainer 2.1 or later, and a ReadWriteMany claim named train-data.
# Trainer sets PET_NNODES, PET_NPROC_PER_NODE, PET_NODE_RANK and PET_MASTER_*, which the launcher reads as torchrun does.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: ft-launcher
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      # There is no failurePolicy: the Job replaces single pods, and once it has failed, so has the TrainJob.
      network:
        publishNotReadyAddresses: true  # pod 0 must have its name before it is ready
      replicatedJobs:
        - name: node  # Trainer looks for this name, the label below, and a container named node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              completionMode: Indexed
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
                      containerName: node
                      operator: In
                      values: [69, 75]
                  - action: FailJob  # out of restarts, bad configuration, or hopeless
                    onExitCodes:
                      containerName: node
                      operator: In
                      values: [1, 2, 93]
              template:
                spec:
                  restartPolicy: Never  # the launcher restarts ranks
                  terminationGracePeriodSeconds: 600  # more than --shutdown-timeout
                  securityContext:
                    fsGroup: 1000
                  containers:
                    - name: node
                      image: ft-train
                      workingDir: /work
                      command:
                        - ft_launcher
                        - --local-addr=$(POD_IP)
                        - --ft-health-port-host=$(POD_IP)
                        - --shutdown-timeout=570
                      env:
                        - name: PET_RDZV_ID  # a replaced pod goes on with this job, and a new job starts anew
                          valueFrom:
                            fieldRef:
                              fieldPath: metadata.labels['jobset.sigs.k8s.io/jobset-uid']
                        - name: JOB_NAME
                          valueFrom:
                            fieldRef:
                              fieldPath: metadata.labels['jobset.sigs.k8s.io/jobset-name']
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
                      volumeMounts:
                        - name: data
                          mountPath: /data
                        - name: data  # the job's own folder, so that no two jobs write to one `checkpoints`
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
