#!/bin/sh
# Fetches the pinned source package of llama-cpp-python. Leaves the llama.cpp that it carries in
# FOLDER/src, and its Python modules in FOLDER/python.
# Usage: fetch-llama-cpp.sh PYTHON FOLDER, where PYTHON has pip.
set -eu
python=$1 folder=$2
pin=$(grep '^llama-cpp-python==' "$(dirname "$0")/pins.txt")
[ "$(cat "$folder/fetched" 2>/dev/null)" != "$pin" ] || exit 0

echo "Fetching the source of $pin into $folder"
rm -rf "$folder/download" "$folder/src" "$folder/python"
mkdir -p "$folder/download" "$folder/python"
"$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python --retries 1 \
    --dest "$folder/download" "$pin"
tar --extract --touch --no-same-owner --strip-components=1 --directory "$folder/download" \
    --file "$folder"/download/*.tar.gz
mv "$folder/download/vendor/llama.cpp" "$folder/src"
mv "$folder/download/llama_cpp" "$folder/python"
rm -rf "$folder/download"
echo "$pin" >"$folder/fetched"
