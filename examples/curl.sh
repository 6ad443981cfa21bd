#!/usr/bin/env bash
# A served model with nothing but curl: curl.sh MODEL PHOTO
set -euo pipefail
url="${TAPWISE_URL:-http://127.0.0.1:8000}"
call() { curl --silent --show-error --fail-with-body "$@"; }

call "$url/v2/models/$1"
echo

# A photo in, and a picture of the same size out.
call "$url/v2/models/$1/infer" --data-binary "@$2" --header 'Accept: image/png' --output result.png

# A job, and its events until it ends.
job="$(call "$url/api/v1/jobs" --data "{\"kind\": \"compile\", \"model\": \"$1\"}" | cut -d '"' -f 4)"
call --no-buffer "$url/api/v1/jobs/$job/events" | grep --only-matching '"state": "[a-z]*"' | uniq
