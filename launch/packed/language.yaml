# What check-gpu packs. It writes the model first, and names it and its text with --set. The two
# types take different paths through the kernel that rounds.
model: llama
format: gguf

data:
  calibration: {path: llama/text.txt, sequence_length: 128, limit: 16}
  eval: {path: llama/text.txt, sequence_length: 96, limit: 8}

steps:
  - quantize_weights:
      type: iq4_nl
      own_text: 256
      overrides: [{match: "*mlp*", type: q4_k}]

evaluate: kl
default_gate: false
