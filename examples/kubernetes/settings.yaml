# What the Jobs and the Deployment share. Both also expect:
# - the image from examples/Dockerfile, pushed where your cluster can pull it;
# - a volume claim `onnx-models` that holds the folder minilm;
# - a Secret `plan-store` with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, unless pods have a role.
apiVersion: v1
kind: ConfigMap
metadata:
  name: triton-provision
data:
  TRITON_PROVISION_REMOTE: s3://plans/prod
  AWS_REGION: us-east-1
  MINILM: /onnx/minilm/onnx/model.onnx
