// Stands in for the compiler's header, on a CPU that has every feature.
#define bit_AVXVNNI 1
#define __get_cpuid_count(leaf, part, eax, ebx, ecx, edx) ((void)(ebx), *(eax) = bit_AVXVNNI)
