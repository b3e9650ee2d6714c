/* A chip with 32 KiB of flash and 32 KiB of RAM. A program that needs more does not link. */
MEMORY {
  FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 32K
  RAM (rw) : ORIGIN = 0x20000000, LENGTH = 32K
}

ENTRY(reset)

SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) } > FLASH
  .rodata : { *(.rodata*) . = ALIGN(4); } > FLASH
  .data : { data_start = .; *(.data*) . = ALIGN(4); data_end = .; } > RAM AT > FLASH
  .bss : { *(.bss*) *(COMMON) . = ALIGN(4); bss_end = .; } > RAM
  data_source = LOADADDR(.data);
  stack_top = ORIGIN(RAM) + LENGTH(RAM);
}
