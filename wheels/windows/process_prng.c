// Wine 8 lacks bcryptprimitives.dll, from which every wheel that is written in Rust takes this one function.
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE * data, SIZE_T size) { return RtlGenRandom(data, (ULONG) size); }
