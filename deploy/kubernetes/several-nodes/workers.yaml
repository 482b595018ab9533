# One replica for each further stage. A worker exits when it loses the head, and joins the next one.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: carpool-worker
spec:
  replicas: 1
  progressDeadlineSeconds: 7200
  strategy: { type: Recreate }
  selector:
    matchLabels: { app.kubernetes.io/name: carpool-nodes, app.kubernetes.io/component: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: carpool-nodes, app.kubernetes.io/component: worker }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: worker
          image: carpool-nodes:0.1.0 # Built from the Dockerfile here and pushed to your registry
          command: [ray, start, --block]
          args: ["--address=carpool-ray:6379", "--node-ip-address=$(VLLM_HOST_IP)"]
          env:
            - name: VLLM_HOST_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
          resources:
            requests: { cpu: "32", memory: 256Gi }
            limits: { memory: 256Gi, nvidia.com/gpu: "8" }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [NET_RAW] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: carpool-models }
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 16Gi }
