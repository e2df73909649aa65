# The official server image, with the module and redis-sem. docs/operating/containers.md says how to run it.
# Any Debian-based tag of redis or valkey/valkey will do; the Alpine ones have no glibc.
ARG SERVER=redis:8

FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN make install DESTDIR=/stage

FROM ${SERVER}
COPY --from=build /stage/ /
COPY deploy/start-node /usr/local/bin/
CMD ["--loadmodule", "/usr/lib/redis/modules/libredis_semaphore.so", "--appendonly", "yes"]
