"""The built-in formats, each of which says what is stored and how activations are quantized.

A new one is a class in this folder and a line below. Its module is imported only when needed.
"""

BUILT_IN = {
    "dense": "floats:Dense",
    "fp16": "floats:Fp16",
    "bf16": "floats:Bf16",
    "bnb-blockwise": "bnb:BnbBlockwise",
    "bnb-int8": "bnb:BnbInt8",
    "bnb-nf4": "bnb:BnbNf4",
    "bnb-fp4": "bnb:BnbFp4",
    "msamp-fp8": "fp8:MsampFp8",
    "te-fp8": "fp8:TeFp8",
    "fp8-rowwise": "fp8:Fp8Rowwise",
    "mxfp8": "micro:MxFp8",
    "mxfp4": "micro:MxFp4",
    "nvfp4": "micro:NvFp4",
    "torchao-int8": "torchao:TorchaoInt8",
    "torchao-fp8": "torchao:TorchaoFp8",
    "int8": "integers:Int8",
    "gptq-int4": "integers:GptqInt4",
    "gptq-int8": "integers:GptqInt8",
    "gguf-q8_0": "gguf:GgufQ8",
    "gguf-q4_0": "gguf:GgufQ4",
}
