# One Job for each kind of GPU in the fleet. Each builds what the remote lacks, pushes it, and ends.
# Run them before rolling out a new model or image.
apiVersion: batch/v1
kind: Job
metadata:
  name: warm-up-l4
spec:
  backoffLimit: 2
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      restartPolicy: Never
      nodeSelector:
        nvidia.com/gpu.product: NVIDIA-L4
      containers:
        - name: triton
          image: triton-provisioned:latest
          args: ["--push", "--timeout=2h"]
          envFrom:
            - configMapRef: { name: triton-provision }
            - secretRef: { name: plan-store, optional: true }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: onnx, mountPath: /onnx, readOnly: true }
            - { name: plans, mountPath: /opt/storage/engines }
      volumes:
        - name: onnx
          persistentVolumeClaim: { claimName: onnx-models, readOnly: true }
        - name: plans
          emptyDir: {}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: warm-up-h100
spec:
  backoffLimit: 2
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      restartPolicy: Never
      nodeSelector:
        nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
      containers:
        - name: triton
          image: triton-provisioned:latest
          args: ["--push", "--timeout=2h"]
          envFrom:
            - configMapRef: { name: triton-provision }
            - secretRef: { name: plan-store, optional: true }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: onnx, mountPath: /onnx, readOnly: true }
            - { name: plans, mountPath: /opt/storage/engines }
      volumes:
        - name: onnx
          persistentVolumeClaim: { claimName: onnx-models, readOnly: true }
        - name: plans
          emptyDir: {}
