# SmolLM2-135M-Instruct at 4 bits, for llama.cpp. `hf download` of its name fetches it.
model: HuggingFaceTB/SmolLM2-135M-Instruct
format: gguf
output: ../out/smollm2-4bit

# With no text of yours, it is calibrated on text that it writes itself.
# data: {calibration: corpus.txt, eval: held_out.txt}

steps:
  - quantize_weights: {bits: 4}
