"""One file for each format: what is stored, and how operands are rounded.

A new one is a file here and a line below. Its module is imported only when it is asked for.
"""

BUILT_IN = {
    "dense": "dense:Dense",
    "fp16": "half:Fp16",
    "bf16": "half:Bf16",
    "bnb-blockwise": "bnb_blockwise:BnbBlockwise",
    "bnb-int8": "bnb_int8:BnbInt8",
    "bnb-nf4": "bnb_4bit:BnbNf4",
    "bnb-fp4": "bnb_4bit:BnbFp4",
    "msamp-fp8": "msamp_fp8:MsampFp8",
    "te-fp8": "te_fp8:TeFp8",
    "fp8-rowwise": "fp8_rowwise:Fp8Rowwise",
    "mxfp8": "mxfp8:MxFp8",
    "mxfp4": "mxfp4:MxFp4",
    "nvfp4": "nvfp4:NvFp4",
    "torchao-int8": "torchao_weights:TorchaoInt8",
    "torchao-fp8": "torchao_weights:TorchaoFp8",
    "int8": "int8:Int8",
    "gptq-int4": "gptq:GptqInt4",
    "gptq-int8": "gptq:GptqInt8",
}
