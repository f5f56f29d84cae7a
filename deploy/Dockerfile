# From the top of the repository:
#   docker build -f deploy/Dockerfile -t gpublame .
#   docker build -f deploy/Dockerfile -t gpublame-node --build-arg FEATURES=--no-default-features .
FROM rust:1.95-bookworm AS build
ARG FEATURES=
WORKDIR /source
COPY . .
RUN cargo install --locked --path crates/gpublame --root /installed $FEATURES

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 65532 -g 65532 /data
COPY --from=build /installed/bin/gpublame /usr/local/bin/
USER 65532:65532
WORKDIR /data
ENV GPUBLAME_STORE=/data/store
EXPOSE 4317 4318
ENTRYPOINT ["gpublame"]
# It does not start without a token: docker run --env GPUBLAME_TOKEN ...
CMD ["serve", "--grpc", "0.0.0.0:4317", "--http", "0.0.0.0:4318"]
