"""The numbers that Python and CUDA share. Every kernel is compiled with each of them as a -D option."""

NO_WINDOW = 2**31 - 1
LATENT_DIM, ROPE_DIM = 512, 64  # of DeepSeek's cache formats

MAX_RANKS = 64
MAX_PEERS = 32  # ranks that can use peer memory
MAX_TOPK = 4096
TOPK_TILE = 16384  # scores that a block of top-k holds in registers
INDEX_QUERIES = 4  # of a request, that share the indexer's pass over its keys
MAX_TREE = 64  # nodes of a draft tree, and tokens of an accepted path
MAX_CACHES = 32  # that one launch of `accept` moves tokens in
MAX_CTAS = 1024  # of an attention kernel
MAX_SCHEDULES = 5  # of a layer: three for dense attention, and two for sparse
MAX_STATES = 32  # that one launch of `merge_states` takes
TABLE_WORDS = 128  # of a table that travels with a kernel's arguments
MAX_TARGETS = 4  # arrays that one launch of `deinterleave` fills

BLOCK_THREADS = 256  # in the kernels that move and merge data
SEND_BLOCKS_PER_SM, MERGE_BLOCKS_PER_SM = 3, 2  # their launch bounds
STATS_BYTES = 8  # a softmax's peak and sum, in float32
CHUNK_BYTES = BLOCK_THREADS * (16 + STATS_BYTES)  # in peer memory: a vector and statistics for each thread
OUTBOX_PIECE = 32  # vectors of an output row that lie together in the outbox
CONTROL_WORDS = 2  # before the channels' round counts: a failure mark, and when the host was last polled

# The sizes of a plan's structs.
HEADER_WORDS, SLOT_WORDS, MASK_WORDS, QUERY_WORDS, WORK_TILE_WORDS, CTA_RANGE_WORDS = 3, 2, 4, 12, 8, 12
LADDER_STEPS = 8  # ways to cut one message, each for half the rows of the last
