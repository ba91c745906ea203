# docs/how-to/deploy.md shows how to run this image.

FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --profile dist --locked --features kafka

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libssl3 tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/rowcast --shell /usr/sbin/nologin rowcast \
    && install -d -o rowcast -g rowcast -m 0700 /var/lib/rowcast \
    && install -d -o rowcast -g rowcast -m 0750 /var/log/rowcast
COPY --from=build /src/target/dist/rowcast /usr/bin/rowcast
COPY conf/application.conf /etc/rowcast/application.conf

USER 10001:10001
ENV ROWCAST_CONFIG=/etc/rowcast/application.conf
VOLUME /var/lib/rowcast
# Exit status 3 means that the agent is running, with dead letters or rejected files.
HEALTHCHECK --start-period=30s CMD rowcast status >/dev/null || [ $? = 3 ]
ENTRYPOINT ["rowcast"]
CMD ["run"]
