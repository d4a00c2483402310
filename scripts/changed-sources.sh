#!/usr/bin/env bash
# Lists the files that differ from main, or where none does, those of the last commit. For each
# header among them it adds one source that includes it, through which a linter can see it.
#
#     changed-sources.sh BUILD_FOLDER
set -euo pipefail

changed_since() { git diff --name-only --diff-filter=d "$1" && git ls-files --others --exclude-standard; }

files=$(changed_since "$(git merge-base HEAD main 2>/dev/null || echo HEAD)")
[[ $files ]] || files=$(changed_since HEAD~1)
echo "$files"

# Ninja names each object, and then indents its source and its headers.
ninja -C "$1" -t deps | awk -v files="$files" -v root="$PWD/" '
    BEGIN { split(files, names, "\n"); for (i in names) if (names[i] ~ /\.h$/) wanted[names[i]] }
    !/^ / { source = ""; next }
    { path = index($1, root) == 1 ? substr($1, length(root) + 1) : $1; sub(/^(\.\.\/)+/, "", path) }
    !source { source = path }
    path in wanted { print source; delete wanted[path] }'
