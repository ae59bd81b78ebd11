FROM rust:1.100-slim-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY migrations migrations
COPY src src
RUN cargo install --locked --path . --root /installed

# The same Debian release as above, because the binary links to its C library.
FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build /installed/bin/postbox /usr/local/bin/postbox
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
ENV POSTBOX_CONFIG=/etc/postbox/postbox.toml
EXPOSE 9464
ENTRYPOINT ["postbox"]
CMD ["run"]
