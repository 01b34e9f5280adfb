# On an Orin, from the repository's root: docker build -f docker/jetpack6.Dockerfile -t llamavision .
FROM nvcr.io/nvidia/l4t-jetpack:r36.4.0
# The fonts stand in for those that a PDF names and does not hold.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        g++ gstreamer1.0-plugins-good gstreamer1.0-tools python3-dev python3-venv \
        fonts-dejavu-core fonts-liberation fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/*
# The image may lack the file that names the release.
ENV LLAMAVISION_JETPACK=6 PATH=/opt/venv/bin:$PATH
ARG EXTRAS=server,video,notify
COPY . /src
RUN python3 -m venv /opt/venv \
    && LLAMAVISION_BACKEND=cuda pip install --no-cache-dir "/src[${EXTRAS}]" \
    && rm -rf /src/vendor/llama.cpp/upstream /src/vendor/llama.cpp/patched

# The GPU's and the cameras' devices belong to the groups video and render. The number of render differs from host to
# host, so run with: --group-add $(getent group render | cut -d: -f3)
RUN useradd --create-home --groups video app && install -d -o app /home/app/.cache
USER app
WORKDIR /home/app
ENTRYPOINT ["llamavision"]
CMD ["doctor"]
