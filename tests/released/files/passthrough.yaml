tenants: passthrough
models:
  simulated: {tokenizer: tokenizer}
