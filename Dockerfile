FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends openssh-client python3
WORKDIR /source
COPY . .
RUN cargo build --release --locked && .ci/image --files target/release/outrigger /image

# `make image` takes ENV, USER and ENTRYPOINT from here too.
FROM scratch
COPY --from=build /image /
ENV PATH=/usr/bin:/bin
USER 65532:65532
ENTRYPOINT ["/usr/bin/outrigger"]
