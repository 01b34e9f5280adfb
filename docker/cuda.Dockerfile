# From the repository's root: docker build -f docker/cuda.Dockerfile -t llamavision .
FROM nvidia/cuda:12.8.1-devel-ubuntu24.04 AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
ARG EXTRAS=server,documents,video,notify,heic
# No GPU is visible while an image is built. Naming only yours is several times faster.
ARG CUDAARCHS="75-real;80-real;86-real;89-real;90;120a-real"
COPY . /src
RUN python3 -m venv /opt/venv \
    && LLAMAVISION_BACKEND=cuda LLAMAVISION_PORTABLE=ON /opt/venv/bin/pip install --no-cache-dir "/src[${EXTRAS}]"

FROM nvidia/cuda:12.8.1-runtime-ubuntu24.04
# The fonts stand in for those that a PDF names and does not hold.
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3 fonts-dejavu-core fonts-liberation fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home app \
    && install -d -o app /home/app/.cache
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
USER app
WORKDIR /home/app
ENTRYPOINT ["llamavision"]
CMD ["doctor"]
