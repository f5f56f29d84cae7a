#!/usr/bin/env bash
# Runs a command beside a real S3 server on loopback: with-s3.sh weed|minio COMMAND...
# `weed` is SeaweedFS. The command gets the AWS variables, and an empty bucket in TEST_BUCKET.
set -euo pipefail
server=$1
shift
if ! command -v "$server" >/dev/null; then
  unset TEST_BUCKET
  echo "$server is missing, so the tests on its bucket are skipped; see tools/programs.sh." >&2
  exec "$@"
fi
folder=$(mktemp -d)
read -r -a port < <(python3 -c '
import socket
listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(8)]
print(*(listener.getsockname()[1] for listener in listeners))')

# The caller's own settings could name another endpoint, or credentials that are fetched from a cloud.
unset "${!AWS_@}"
export AWS_ACCESS_KEY_ID=tester AWS_SECRET_ACCESS_KEY=not-a-secret AWS_REGION=us-east-1
export AWS_ENDPOINT_URL=http://127.0.0.1:${port[6]} TEST_BUCKET=s3://tests
export NO_PROXY=127.0.0.1,localhost${NO_PROXY:+,$NO_PROXY}
start_weed() {
  exec weed server -dir=. -master.telemetry=false -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.volumeSizeLimitMB=256 -volume.max=40 \
    -master.port="${port[0]}" -master.port.grpc="${port[1]}" -volume.port="${port[2]}" -volume.port.grpc="${port[3]}" \
    -filer.port="${port[4]}" -filer.port.grpc="${port[5]}" -s3 -s3.port="${port[6]}" -s3.port.grpc="${port[7]}" \
    -s3.port.iceberg=0
}
start_minio() {
  # It would otherwise ask its maker for updates, and serve a console on every address.
  export MINIO_UPDATE=off MINIO_CALLHOME_ENABLE=off MINIO_BROWSER=off
  export MINIO_ROOT_USER=$AWS_ACCESS_KEY_ID MINIO_ROOT_PASSWORD=$AWS_SECRET_ACCESS_KEY
  exec minio server --quiet --certs-dir=certs --address="127.0.0.1:${port[6]}" --console-address="127.0.0.1:${port[7]}" data
}
(cd "$folder" && "start_$server" >log 2>&1) &
trap 'set +e; kill -KILL $!; wait $! 2>/dev/null; rm -rf "$folder"' EXIT

put() {
  curl --silent --noproxy '*' --max-time 5 --output /dev/null --write-out '%{http_code}' --request PUT \
    --aws-sigv4 "aws:amz:$AWS_REGION:s3" --user "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" \
    --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "$@" || true
}
until put "$AWS_ENDPOINT_URL/tests" >/dev/null && [[ $(put --data x "$AWS_ENDPOINT_URL/tests/ready") == 200 ]]; do
  ((SECONDS < 120)) || { tail "$folder/log" >&2; exit 1; }
  sleep 0.5
done
"$@"
