/* Runs a generated source on each sample from standard input. For each it writes what the
 * source shows to QT_OBSERVE, if that is defined, and then the outputs.
 *
 * The compiler is given the source's header, INPUT_SIZES and OUTPUT_SIZES as lists of bytes, and
 * CALL, the call of the source on `inputs` and `outputs`. */

#include <stdio.h>
#include <stdlib.h>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

#ifdef QT_OBSERVE
void QT_OBSERVE(const void *data, size_t bytes) { fwrite(data, 1, bytes, stdout); }
#endif

static const size_t input_sizes[] = {INPUT_SIZES}, output_sizes[] = {OUTPUT_SIZES};
/* Each has an allocation of its own, so that a sanitizer sees where it ends. */
static void *inputs[COUNT(input_sizes)], *outputs[COUNT(output_sizes)];

int main(void) {
#ifdef _WIN32
  _setmode(_fileno(stdin), _O_BINARY);
  _setmode(_fileno(stdout), _O_BINARY);
#endif
  for (size_t n = 0; n < COUNT(inputs); n++) inputs[n] = malloc(input_sizes[n]);
  for (size_t n = 0; n < COUNT(outputs); n++) outputs[n] = malloc(output_sizes[n]);
  for (;;) {
    for (size_t n = 0; n < COUNT(inputs); n++) {
      if (fread(inputs[n], 1, input_sizes[n], stdin) < input_sizes[n]) return 0;
    }
    CALL;
    for (size_t n = 0; n < COUNT(outputs); n++) {
      fwrite(outputs[n], 1, output_sizes[n], stdout);
    }
  }
}
