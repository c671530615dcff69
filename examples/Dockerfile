# Triton with triton-provision as its entrypoint, serving the MiniLM example. From the project's root:
#
#   docker build -f examples/Dockerfile -t triton-provisioned .
#   docker run --gpus all -p 8000:8000 -v plans:/opt/storage/engines \
#     -v "$PWD/minilm:/opt/app/minilm:ro" triton-provisioned
ARG TRITON_RELEASE=24.10

# Built here, the binary needs glibc 2.34 and so runs on Triton's Ubuntu 22.04 images.
FROM rust:1-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY src src
COPY templates templates
RUN cargo build --locked --release

FROM nvcr.io/nvidia/tritonserver:${TRITON_RELEASE}-py3
COPY --from=build /src/target/release/triton-provision /usr/local/bin/
COPY examples/triton-provision.yaml /opt/app/
COPY examples/triton-repo /opt/app/triton-repo
ENV STORAGE=/opt/storage \
    TRITON_PROVISION_MANIFEST=/opt/app/triton-provision.yaml
# NVIDIA's script sets up the driver's compatibility libraries, and then execs its arguments.
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "triton-provision"]
CMD ["--", "tritonserver", "--model-repository=/opt/app/triton-repo"]
