# From the repository's root: docker build -f docker/cpu.Dockerfile -t llamavision .
FROM python:3.13-trixie AS build
ARG EXTRAS=server,documents,video,notify,heic
COPY . /src
RUN python -m venv /opt/venv \
    && LLAMAVISION_PORTABLE=ON /opt/venv/bin/pip install --no-cache-dir "/src[${EXTRAS}]"

FROM python:3.13-slim-trixie
# These fonts stand in for those that a PDF names and does not hold.
RUN apt-get update \
    && apt-get install -y --no-install-recommends fonts-dejavu-core fonts-liberation fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
RUN useradd --create-home app && install -d -o app /home/app/.cache
USER app
WORKDIR /home/app
ENTRYPOINT ["llamavision"]
CMD ["doctor"]
