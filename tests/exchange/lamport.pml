/* The Lamport protocol of kernels/exchange/lamport.cuh, as `exchange_chunks` and `receive` in combine.cu use
 * it. test_protocol.py has spin try every order of events in it.
 *
 * Two ranks go through ROUNDS rounds on one channel, and either shard may be empty in any round. Every store
 * is delayed, the resets of a rank's own buffer too. Stores land in any order, except that those of one rank
 * keep their order if they go to one word or have a fence between them. A rank sees its own stores at once.
 *
 * The model checks that a reader takes only values of the current round, that no value is overwritten or
 * left behind, and that no rank waits for ever, which spin would report as an invalid end state.
 *
 * It is written by hand, and is simpler than the code in these ways:
 *   - A block is one thread, so its barriers are taken to be right.
 *   - A kernel boundary is taken to be a fence, and the round count to survive it.
 *   - Loads are never reordered, so only the release half of the fence is put to the test.
 *   - A chunk is one row with a vector of one word, and what a rank sends to itself is left out.
 *   - Data is never the sentinel, and there are no deadlines.
 *   - Every round is a merge. The query gather and top-k put other messages in the same buffers.
 *
 * Each of these switches breaks the protocol:
 *   -DNO_FENCE            There is no fence between rounds.
 *   -DONE_BUFFER          Every round uses the same buffer.
 *   -DSILENT_EMPTY_SHARD  An empty shard sends nothing. Its peer has to know that beforehand, so here both
 *                         ranks know that the shard of rank 1 is always empty.
 */

#define ROUNDS 6

#ifdef ONE_BUFFER
#define BUFFERS 1
#else
#define BUFFERS 2
#endif

#ifdef SILENT_EMPTY_SHARD
#define is_silent(r) (r == 1)
#else
#define is_silent(r) false
#endif

/* Each word of a chunk holds the number of its round, and an empty shard adds EMPTY to its SUM. */
#define VECTOR 0
#define PEAK 1
#define SUM 2
#define WORDS 3
#define EMPTY 64
#define SENTINEL 255

#define peer (1 - rank)
#define ADDRESSES (2 * BUFFERS * WORDS)
#define destination(at) ((peer * BUFFERS + round % BUFFERS) * WORDS + at)
#define source(at) ((rank * BUFFERS + round % BUFFERS) * WORDS + at)

byte memory[ADDRESSES] = SENTINEL;
byte finished;

/* A rank's stores wait here, oldest first, each as its address, the count of earlier fences, and its value.
 * There is room for all that a rank ever stores. Its only stores to its own buffer are resets. */
chan delayed[2] = [2 * WORDS * ROUNDS] of { byte, byte, byte };

#define send(at, value) delayed[rank] ! destination(at), fences, value
#define reset(at) delayed[rank] ! source(at), fences, SENTINEL
#define peek(at) (delayed[rank] ?? [eval(source(at)), _, _] -> SENTINEL : memory[source(at)])

#define arrived(word) (word != SENTINEL)
#define has_output(sum) (sum < EMPTY)
#define is_there(out, peak, sum) (arrived(peak) && arrived(sum) && (!has_output(sum) || arrived(out)))

inline receive() {
  do
  :: out = peek(VECTOR);
     peak = peek(PEAK);
     sum = peek(SUM);
     if
     :: is_there(out, peak, sum) -> break
     /* The rank sleeps until another look would succeed, so that endless polling shows as a deadlock. */
     :: else -> is_there(peek(VECTOR), peek(PEAK), peek(SUM))
     fi
  od;
  atomic {
    assert(peak == round && sum % EMPTY == round);
    if
    :: has_output(sum) -> assert(out == round); reset(VECTOR)
    :: else
    fi;
    reset(PEAK);
    reset(SUM);
    out = 0; peak = 0; sum = 0  /* Forgetting them leaves fewer states to search. */
  }
}

proctype exchange_chunks(bit rank) {
  byte round, fences, out, peak, sum;
  for (round : 0 .. ROUNDS - 1) {
    atomic {
      if
      :: !is_silent(rank) -> send(VECTOR, round); send(PEAK, round); send(SUM, round)
      :: !is_silent(rank) -> send(PEAK, round); send(SUM, round + EMPTY)
      :: else
      fi
    }
    if
    :: !is_silent(peer) -> receive()
    :: else
    fi;
#ifndef NO_FENCE
    fences++
#endif
  }
  finished++
}

/* This lands a rank's oldest store to one address, unless a fence lies between it and the oldest of all.
 * Data must land on the sentinel, or it overwrites a value that has not been reset. */
proctype land(bit rank; byte address) {
  byte fences, value;
end:
  do
  :: d_step {
       delayed[rank] ?? [eval(address), _, _] ->
       delayed[rank] ? <_, fences, _>;
       if
       :: delayed[rank] ?? [eval(address), eval(fences), _] ->
          delayed[rank] ?? eval(address), eval(fences), value;
          printf("rank %d: %d lands on %d at address %d\n", rank, value, memory[address], address);
          assert(value == SENTINEL || memory[address] == SENTINEL);
          memory[address] = value
       :: else
       fi;
       fences = 0; value = 0
     }
  od
}

init {
  byte address;
  atomic {
    for (address : 0 .. ADDRESSES - 1) { run land(0, address); run land(1, address) }
    run exchange_chunks(0);
    run exchange_chunks(1)
  }
  /* In the end, everything that was sent has been taken and reset. */
  finished == 2 && empty(delayed[0]) && empty(delayed[1]);
  for (address : 0 .. ADDRESSES - 1) { assert(memory[address] == SENTINEL) }
}
