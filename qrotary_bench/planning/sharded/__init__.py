"""`--ranks`: what each rank of `train --shard` holds, and what it sends."""
