ARG BASE=python:3.15-slim-trixie

FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY app app
COPY migrations migrations
RUN python -m venv --without-pip /opt/tierwise \
    && python -m pip --python /opt/tierwise/bin/python install --no-cache-dir \
        --only-binary :all: --constraint constraints.txt '.[azure,bedrock,sandbox,tracing,vertex]' \
    && rm -r /opt/tierwise/lib/python*/site-packages/scipy/*/tests \
        /opt/tierwise/lib/python*/site-packages/sklearn/*/tests

FROM ${BASE}
# Bubblewrap runs full Python where the runtime allows user namespaces; Monty runs anywhere.
# The base has no bytecode, and under a read-only root every start would compile it again.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap \
    && rm -r /var/lib/apt/lists/* \
    && python -m compileall -q -x '/(site-packages|test|tests|idlelib)/' /usr/local/lib \
    && useradd --uid 10001 --user-group --home-dir /data --shell /usr/sbin/nologin tierwise \
    && install --directory --owner tierwise --group tierwise /data
COPY --from=build /opt/tierwise /opt/tierwise
ENV PATH=/opt/tierwise/bin:$PATH
USER 10001:10001
WORKDIR /data
EXPOSE 8080
ENTRYPOINT ["tierwise"]
CMD ["serve", "--host", "0.0.0.0"]
