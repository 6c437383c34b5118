# The job image, with the clients that talk to a job's Docker socket.
FROM testbed-lab/job
COPY docker /usr/local/bin/
COPY node_modules /node_modules
