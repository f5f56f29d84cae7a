#!/bin/sh
# Runs `nightly` on four simulated weeks, and keeps the trend page and the last day: sample_month.sh GPUBLAME SCRATCH OUT
set -eu
binary=$1 scratch=$2 out=$3
last=2026-03-28

rm -rf "$scratch" "$out"
mkdir -p "$scratch" "$out/$last"
cd "$scratch"
"$binary" simulate --store store --verifications 420000 --start 2026-03-01T00:00:00Z --duration 28d --gpu-interval 15 \
    --faults heat,slow_dependency,neighbour,full_memory,surge,power_limit --lasting slower_version --lasting-after 470h
"$binary" nightly --store store --out days --date $last

cp days/index.html days/trend.json "$out"
cp days/$last/*.html "$out/$last"
# The other days' pages would take 30 MB, so the links to them become plain text.
perl -pi -e 's{<a href="(?:\.\./)?(?!'$last')\d{4}-\d\d-\d\d/[^"]*"[^>]*>(.*?)</a>}{$1}g; s{\Q'"$scratch"'/\E}{}g' \
    "$out/index.html" "$out/$last"/*.html
