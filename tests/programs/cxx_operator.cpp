// Reduces with an operation of the C++ bindings, whose function takes a count and a datatype object, not pointers.
#include <cstdio>
#include <mpi.h>

static void multiply(const void *input, void *output, int count, const MPI::Datatype &type) {
    for (int i = 0; type == MPI::INT && i < count; i++)
        static_cast<int *>(output)[i] *= static_cast<const int *>(input)[i];
}

int main() {
    MPI::Init();
    MPI::Op op;
    op.Init(multiply, true);
    int input[2] = {MPI::COMM_WORLD.Get_rank() + 2, 5}, product[2];
    MPI::COMM_WORLD.Allreduce(input, product, 2, MPI::INT, op);
    std::printf("products %d %d\n", product[0], product[1]);
    op.Free();
    MPI::Finalize();
}
