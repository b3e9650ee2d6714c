/* Every operator, each after those that it needs.
 *
 * A generated source holds only the definitions that it uses, which library.py cuts out. So each
 * definition has one name that starts with qt_, and a blank line before and after it. */

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#include "functions.c"
#include "loops.c"
#include "lines.c"
#include "levels.c"
#include "whole.c"
#include "weights.c"
#include "windows.c"
#include "sums.c"
#include "layer.c"
#include "recurrent.c"
