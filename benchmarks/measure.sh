#!/usr/bin/env bash
# Measures every table of docs/performance.md, or the named ones. All take about 30 minutes on two
# cores. Run it in the project's environment with nothing else running, and then run tables.py.
#
#   DATA     a folder with the public data sets that are named below
#   MODELS   SmolLM2-360M for the peers: see compare.py
#   FITTED   its Q8_0.gguf, and its smaller files, made with an importance matrix
#   TEXTS    see other_tasks in labels.py
#   SMOLVLM  llama-server's flags for SmolVLM-256M at Q8_0: -m FILE --mmproj FILE
#   LLAMA_SERVER, OLLAMA, OPENVINO_PYTHON   the peers' programs
set -euo pipefail
cd "$(dirname "$0")"
export HF_HUB_DISABLE_TELEMETRY=1

script() { python "$@" --out "results/$table.json"; }
bench() { chairlift bench "$@" --repeat 3 --json >"results/$table.json"; }

tables=(peers ollama quality start embeddings embeddings-quality labels labels-others labels-multi
  labels-rates pictures stall isolation speculation draft simulator)
for table in "${@:-${tables[@]}}"; do
  case $table in
  peers)
    python compare.py --models "$MODELS" --llama-server "$LLAMA_SERVER" \
      --openvino-python "$OPENVINO_PYTHON" --out results/peers
    rm results/peers.png
    ;;
  ollama) script on_demand.py ollama --gguf "$MODELS/Q4_K_M.gguf" --ollama "$OLLAMA" --repeat 2 ;;
  quality)
    script quality.py "$DATA/wikitext2_raw_test_head.txt" "$FITTED"/{Q8_0,Q5_K_M,Q4_K_M,IQ4_NL}.gguf
    ;;
  start) script on_demand.py start --gguf "$MODELS/Q4_K_M.gguf" --llama-server "$LLAMA_SERVER" ;;
  embeddings) script embeddings.py peer "$DATA/banking77_test.csv" ;;
  embeddings-quality) script embeddings.py quality "$DATA/banking77_test.csv" ;;
  labels) script labels.py intents "$DATA/banking77_test.csv" --sets 3 --seed 2000 ;;
  labels-others) script labels.py others "$TEXTS" --seed 2000 ;;
  labels-multi) script labels.py multi "$DATA/banking77_test.csv" --sets 3 --seed 2000 ;;
  labels-rates)
    script labels.py rates "$DATA/banking77_test.csv" --only "77 intents, 2 examples each"
    ;;
  pictures) script pictures.py speed --llama-server "$LLAMA_SERVER $SMOLVLM" --dtype bfloat16 ;;
  stall) bench serve --speculate off --workload stall --compare max_gap_ms=0,100 ;;
  isolation) script isolation.py ;;
  speculation) bench speculation ;;
  draft) script studies.py draft --prompts "$DATA/mt_bench_question.jsonl" ;;
  simulator) script simulator_accuracy.py "$DATA/AzureLLMInferenceTrace_conv.csv" ;;
  *) echo "there is no table $table: use ${tables[*]}" >&2 && exit 2 ;;
  esac
done
