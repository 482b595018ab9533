# The first pipeline stage, with Ray's head and Carpool's port.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: carpool-head
spec:
  replicas: 1
  progressDeadlineSeconds: 7200
  strategy: { type: Recreate }
  selector:
    matchLabels: { app.kubernetes.io/name: carpool-nodes, app.kubernetes.io/component: head }
  template:
    metadata:
      labels: { app.kubernetes.io/name: carpool-nodes, app.kubernetes.io/component: head }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: head
          image: carpool-nodes:0.1.0 # Built from the Dockerfile here and pushed to your registry
          command: [sh, -c]
          args:
            - >-
              ray start --head --port=6379 --node-ip-address="$VLLM_HOST_IP" --include-dashboard=false
              && exec carpool serve --host=0.0.0.0 --port=8080 --set=distributed_executor_backend=ray
          env:
            - name: VLLM_HOST_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            - name: OPTION_MODEL_ID
              value: meta-llama/Llama-3.1-405B-Instruct
            - name: OPTION_BACKEND
              value: vllm
            - name: OPTION_TENSOR_PARALLEL_DEGREE # The GPUs of one pod
              value: "8"
            - name: OPTION_PIPELINE_PARALLEL_DEGREE # This pod and the workers
              value: "2"
            - name: CARPOOL_API_KEY
              valueFrom:
                secretKeyRef: { name: carpool, key: api-key }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: huggingface, key: token, optional: true }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: ray, containerPort: 6379 }
          startupProbe:
            httpGet: { path: /ping, port: http }
            periodSeconds: 10
            failureThreshold: 720
          readinessProbe:
            httpGet: { path: /ping, port: http }
            periodSeconds: 5
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /ping, port: http }
            periodSeconds: 15
            timeoutSeconds: 5
            failureThreshold: 4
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
