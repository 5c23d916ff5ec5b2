/* The Lamport protocol of kernels/exchange/lamport.cuh, as combine.cu and receive.cuh use it, and attention
 * through outbox.cuh. test_protocol.py has spin try every order of events in it.
 *
 * Two ranks go through ROUNDS rounds on one channel. In any round, a rank's vector may go ahead from
 * attention, go with the statistics, or be left out for an empty shard. Every store is delayed, the resets of
 * a rank's own buffer too. Stores land in any order, except that those of one rank keep their order if they
 * go to one word or have a fence between them. A rank sees its own stores at once.
 *
 * The model checks that a reader takes only values of the current round, that no value is overwritten or
 * left behind, and that no rank waits for ever, which spin would report as an invalid end state.
 *
 * It is not derived from the code, and is simpler than it in these ways:
 *   - A block is one thread, so its barriers are taken to be right.
 *   - The kernel boundary after a round is taken to be a fence, and the round count to survive it. The one
 *     between attention and the exchange is not needed, and is left out.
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
 *   -DEARLY_OUTBOX        Attention sends while the round before is still waiting, as without `pdl_wait`.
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

/* Each word of a chunk holds the number of its round, and SUM has the SIGN bit if no vector is sent. */
#define VECTOR 0
#define PEAK 1
#define SUM 2
#define WORDS 3
#define SIGN 64
#define SENTINEL 255

#define peer (1 - rank)
#define ADDRESSES (2 * BUFFERS * WORDS)
#define destination(n, at) ((peer * BUFFERS + (n) % BUFFERS) * WORDS + at)
#define source(at) ((rank * BUFFERS + round % BUFFERS) * WORDS + at)

byte memory[ADDRESSES] = SENTINEL;
byte finished;

/* A rank's stores wait here, oldest first, each as its address, the count of earlier fences, and its value.
 * There is room for all that a rank ever stores. Its only stores to its own buffer are resets. */
chan delayed[2] = [2 * WORDS * ROUNDS] of { byte, byte, byte };

#define send_in(n, at, value) delayed[rank] ! destination(n, at), fences, value
#define send(at, value) send_in(round, at, value)
#define reset(at) delayed[rank] ! source(at), fences, SENTINEL
#define peek(at) (delayed[rank] ?? [eval(source(at)), _, _] -> SENTINEL : memory[source(at)])

#define arrived(word) (word != SENTINEL)
#define has_vectors(sum) (sum < SIGN)
#define is_there(out, peak, sum) (arrived(peak) && arrived(sum) && (!has_vectors(sum) || arrived(out)))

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
    assert(peak == round && sum % SIGN == round);
    if
    :: has_vectors(sum) -> assert(out == round); reset(VECTOR)
    :: else
    fi;
    reset(PEAK);
    reset(SUM);
    out = 0; peak = 0; sum = 0  /* Forgetting them leaves fewer states to search. */
  }
}

/* A row with only one KV split goes to the outbox, which is the peer's buffer of round n. */
inline attend(n) {
  atomic {
    if
    :: !is_silent(rank) && n < ROUNDS -> send_in(n, VECTOR, n); is_sent = true
    :: skip
    fi
  }
}

proctype layers(bit rank) {
  byte round, fences, out, peak, sum;
  bool is_sent;
  for (round : 0 .. ROUNDS - 1) {
#ifndef EARLY_OUTBOX
    attend(round);
#endif
    atomic {
      if
      :: is_sent -> send(PEAK, round); send(SUM, round); is_sent = false
      :: !is_sent && !is_silent(rank) -> send(VECTOR, round); send(PEAK, round); send(SUM, round)
      :: !is_sent && !is_silent(rank) -> send(PEAK, round); send(SUM, round + SIGN)
      :: else
      fi
    }
#ifdef EARLY_OUTBOX
    attend(round + 1);
#endif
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
    run layers(0);
    run layers(1)
  }
  /* In the end, everything that was sent has been taken and reset. */
  finished == 2 && empty(delayed[0]) && empty(delayed[1]);
  for (address : 0 .. ADDRESSES - 1) { assert(memory[address] == SENTINEL) }
}
