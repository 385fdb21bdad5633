! MPI_Pack, MPI_Unpack and MPI_Sendrecv_replace through the mpi and mpi_f08 modules. Each packs 2 * 4000 bytes.
module checks
  implicit none
  integer, parameter :: column_count = 1000, untouched = -1
contains
  ! A matrix whose second row has the pattern of `source_rank`.
  function make_matrix(source_rank) result(matrix)
    integer, intent(in) :: source_rank
    integer :: matrix(3, column_count), i
    matrix = untouched
    matrix(2, :) = [(source_rank * column_count + i, i = 1, column_count)]
  end function

  subroutine check(condition, description)
    logical, intent(in) :: condition
    character(*), intent(in) :: description
    if (.not. condition) error stop description
  end subroutine
end module

subroutine check_mpi_module(rank, next, previous)
  use checks
  use mpi
  implicit none
  integer, intent(in) :: rank, next, previous
  integer :: matrix(3, column_count), packed(column_count), row_type, position, error
  call MPI_Type_vector(column_count, 1, 3, MPI_INTEGER, row_type, error)
  call MPI_Type_commit(row_type, error)
  matrix = make_matrix(rank)
  position = 0
  call MPI_Pack(matrix(2, 1), 1, row_type, packed, 4 * column_count, position, MPI_COMM_WORLD, error)
  call check(position == 4 * column_count .and. all(packed == matrix(2, :)), 'wrong result of MPI_Pack in mpi')
  matrix = untouched
  position = 0
  call MPI_Unpack(packed, 4 * column_count, position, matrix(2, 1), 1, row_type, MPI_COMM_WORLD, error)
  call check(all(matrix == make_matrix(rank)), 'wrong result of MPI_Unpack in mpi')
  call MPI_Sendrecv_replace(matrix(2, 1), 1, row_type, next, 0, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error)
  call check(all(matrix == make_matrix(previous)), 'wrong result of MPI_Sendrecv_replace in mpi')
  call MPI_Type_free(row_type, error)
end subroutine

program pack_fortran
  use checks
  use mpi_f08
  implicit none
  integer :: matrix(3, column_count), packed(column_count), position, rank, rank_count, next, previous
  type(MPI_Datatype) :: row_type
  type(MPI_Status) :: status

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, rank_count)
  next = mod(rank + 1, rank_count)
  previous = mod(rank + rank_count - 1, rank_count)
  call check_mpi_module(rank, next, previous)

  call MPI_Type_vector(column_count, 1, 3, MPI_INTEGER, row_type)
  call MPI_Type_commit(row_type)
  matrix = make_matrix(rank)
  position = 0
  call MPI_Pack(matrix(2, 1), 1, row_type, packed, 4 * column_count, position, MPI_COMM_WORLD)
  call check(position == 4 * column_count .and. all(packed == matrix(2, :)), 'wrong result of MPI_Pack in mpi_f08')
  matrix = untouched
  position = 0
  call MPI_Unpack(packed, 4 * column_count, position, matrix(2, 1), 1, row_type, MPI_COMM_WORLD)
  call check(all(matrix == make_matrix(rank)), 'wrong result of MPI_Unpack in mpi_f08')
  call MPI_Sendrecv_replace(matrix(2, 1), 1, row_type, next, 7, MPI_ANY_SOURCE, 7, MPI_COMM_WORLD, status)
  call check(all(matrix == make_matrix(previous)) .and. status%MPI_SOURCE == previous, &
             'wrong result of MPI_Sendrecv_replace in mpi_f08')
  call MPI_Type_free(row_type)
  call MPI_Finalize()
end program
