# Serving pods never build. Without a plan for its GPU a pod exits with status 5 and says why,
# and the rollout stops there while the old pods go on serving.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  selector:
    matchLabels: { app: triton }
  template:
    metadata:
      labels: { app: triton }
    spec:
      nodeSelector:
        nvidia.com/gpu.product: NVIDIA-L4
      containers:
        - name: triton
          image: triton-provisioned:latest
          args: ["--no-build", "--", "tritonserver", "--model-repository=/opt/app/triton-repo"]
          envFrom:
            - configMapRef: { name: triton-provision }
            - secretRef: { name: plan-store, optional: true }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: onnx, mountPath: /onnx, readOnly: true }
            - { name: plans, mountPath: /opt/storage/engines }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
          startupProbe:
            httpGet: { path: /v2/health/live, port: http }
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: http }
      volumes:
        - name: onnx
          persistentVolumeClaim: { claimName: onnx-models, readOnly: true }
        - name: plans
          emptyDir: {}
