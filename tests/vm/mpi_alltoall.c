// Exchanges distinct data between all ranks, in sizes from eager to rendezvous, and checks every
// word of it. Usage: mpi_alltoall ROUNDS
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static const int block_words[] = {1, 16, 250, 2000, 5000, 40000};

struct exchange {
  int rank;
  int ranks;
  int words;
  uint32_t number;
};

static uint32_t expected_word(const struct exchange* exchange, int from, int to, int index) {
  const uint32_t block = (exchange->number * exchange->ranks + from) * exchange->ranks + to;
  return (block + 1) * 2654435761U + index;
}

static long count_wrong_words(const struct exchange* exchange) {
  const size_t total = (size_t)exchange->words * exchange->ranks;
  uint32_t* sent = calloc(2 * total, sizeof *sent);
  if (sent == NULL) return (long)total + MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  uint32_t* received = sent + total;

  uint32_t* next = sent;
  for (int to = 0; to < exchange->ranks; ++to) {
    for (int i = 0; i < exchange->words; ++i) {
      *next++ = expected_word(exchange, exchange->rank, to, i);
    }
  }
  MPI_Alltoall(sent, exchange->words, MPI_UINT32_T, received, exchange->words, MPI_UINT32_T,
               MPI_COMM_WORLD);
  long wrong = 0;
  for (int from = 0; from < exchange->ranks; ++from) {
    for (int i = 0; i < exchange->words; ++i) {
      wrong += *received++ != expected_word(exchange, from, exchange->rank, i);
    }
  }
  free(sent);
  return wrong;
}

int main(int argc, char** argv) {
  const long rounds = argc == 2 ? strtol(argv[1], NULL, 10) : 0;
  if (rounds <= 0) {
    fputs("usage: mpi_alltoall ROUNDS\n", stderr);
    return EXIT_FAILURE;
  }
  struct exchange exchange = {0};
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &exchange.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &exchange.ranks);

  long wrong = 0;
  for (long round = 0; round < rounds; ++round) {
    for (size_t size = 0; size < sizeof block_words / sizeof *block_words; ++size) {
      exchange.words = block_words[size];
      wrong += count_wrong_words(&exchange);
      ++exchange.number;
    }
  }
  MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
  if (exchange.rank == 0) {
    printf("%d ranks, %u exchanges, %ld wrong words\n", exchange.ranks, exchange.number, wrong);
  }
  MPI_Finalize();
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
