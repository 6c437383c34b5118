# The image of jobs that name none. The agent supplies the user, HOME and the init, so everything
# here lies outside any home folder and can be read by all.
FROM ubuntu:24.04

SHELL ["/bin/bash", "-o", "pipefail", "-c"]
ENV LANG=C.UTF-8 \
    PATH=/opt/node/bin:/opt/encore/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    PLAYWRIGHT_BROWSERS_PATH=/opt/playwright
ARG DEBIAN_FRONTEND=noninteractive

# The compilers and Python are for dependencies that node-gyp builds.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates curl g++ git git-lfs jq make openssh-client postgresql-client procps \
        python3 unzip xz-utils \
    && rm -rf /var/lib/apt/lists/*

# No shims: set-up asks mise for the Node that a project pins, and puts that on PATH itself.
ARG MISE_VERSION=v2026.9.15
ARG NODE_VERSION=24.16.0
ARG PNPM_VERSION=12.31.0
RUN curl -fsSL https://mise.run | MISE_INSTALL_PATH=/usr/local/bin/mise sh \
    && MISE_NODE_NPM_SHIM=false mise install-into "node@$NODE_VERSION" /opt/node \
    && npm install --global "pnpm@$PNPM_VERSION" \
    && chmod -R a+rX /opt/node \
    && rm -rf /root/.cache /root/.local /root/.npm

ARG PLAYWRIGHT_VERSION=1.66.1
RUN npx --yes "playwright@$PLAYWRIGHT_VERSION" install --with-deps \
    && chmod -R a+rX /opt/playwright \
    && rm -rf /var/lib/apt/lists/* /root/.npm

ARG ENCORE_VERSION=none
RUN if [[ $ENCORE_VERSION != none ]]; then \
        curl -fsSL https://encore.dev/install.sh | ENCORE_INSTALL=/opt/encore bash -s -- "$ENCORE_VERSION" \
        && chmod -R a+rX /opt/encore; \
    fi
