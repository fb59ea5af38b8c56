# Trains a bundle; see docs/rented-gpu.md. The full Python image has the C compiler that torch.compile needs.
# torch brings its own CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.11

WORKDIR /source
COPY . .
RUN pip install --no-cache-dir ".[wandb,bitsandbytes]"

# Mount a folder at /downloads to keep the weights from one container to the next.
ENV HF_HOME=/downloads
WORKDIR /job
ENTRYPOINT ["h3core", "train", "--config", "run.yaml"]
