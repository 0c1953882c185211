# Build from the repository's root: docker build -f compose/Dockerfile .
FROM python:3.11-slim

WORKDIR /source
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt ".[fabric]" \
    && useradd --uid 10001 --create-home dppfl \
    && install -d -o dppfl -m 700 /federation

USER dppfl
WORKDIR /home/dppfl
ENTRYPOINT ["dppfl"]
