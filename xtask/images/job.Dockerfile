# The tests' stand-in for images/job. Its context is a Node installation that has pnpm.
FROM testbed-lab/debian
COPY . /opt/node
COPY machine-ca.crt /etc/ssl/certs/ca-certificates.crt
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/node/bin \
    LANG=C.UTF-8 \
    NODE_EXTRA_CA_CERTS=/etc/ssl/certs/ca-certificates.crt \
    PLAYWRIGHT_SKIP_BROWSER_DOWNLOAD=1 \
    PUPPETEER_SKIP_DOWNLOAD=1 \
    SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
