# The image for kuberay-job.yaml. It has not been built, or launched on a cloud.
# From the root of the checkout:
#
#   docker build -f configs/kuberay/Dockerfile -t REGISTRY/raysuite:ray-2.61.0 .
#   docker push REGISTRY/raysuite:ray-2.61.0

# DeepSpeed compiles its operators with this image's nvcc, whose CUDA must be torch's: 13.
FROM rayproject/ray:2.61.0-py314-cu130
ENV CUDA_HOME=/usr/local/cuda RAY_USAGE_STATS_ENABLED=0

RUN sudo apt-get update -qq && sudo apt-get install -y -qq wordnet-base

COPY --chown=ray pyproject.toml requirements.lock README.md /home/ray/checkout/
# raysuite/configs is a symbolic link to this directory.
COPY --chown=ray configs /home/ray/checkout/configs
COPY --chown=ray raysuite /home/ray/checkout/raysuite
RUN cd /home/ray/checkout && pip install --no-cache-dir --constraint requirements.lock '.[parse]'

# In the image, so that every pod has the same TextFlint and none installs anything.
RUN python -m spacy download en_core_web_sm-3.8.0 --direct && raysuite setup
