! A derived type and a non-commutative user operation through mpi_f08.
module affine_maps
  use, intrinsic :: iso_c_binding, only: c_ptr, c_f_pointer
  use mpi_f08
  implicit none

  ! x -> scale * x + shift. The datatype omits `label`.
  type, bind(c) :: affine
    integer :: scale, label
    double precision :: shift
  end type
  type(MPI_Datatype) :: affine_type
contains
  subroutine compose(left_address, right_address, count, datatype)
    type(c_ptr), value :: left_address, right_address
    integer :: count
    type(MPI_Datatype) :: datatype
    type(affine), pointer :: left(:), right(:)
    if (datatype /= affine_type) error stop 'compose: datatype is not affine_type'
    call c_f_pointer(left_address, left, [count])
    call c_f_pointer(right_address, right, [count])
    right%shift = right%scale * left%shift + right%shift
    right%scale = right%scale * left%scale
  end subroutine

  elemental type(affine) function get_map(source_rank, i)
    integer, intent(in) :: source_rank, i
    get_map = affine(2 + mod(source_rank + i, 3), -1, dble(source_rank + mod(i, 11)))
  end function

  ! Checks that `maps` contains the composition of the maps of ranks `first_rank` to `last_rank`.
  subroutine check_maps(maps, first_rank, last_rank, description)
    type(affine), intent(in) :: maps(:)
    integer, intent(in) :: first_rank, last_rank
    character(*), intent(in) :: description
    type(affine) :: expected, map
    integer :: i, source_rank
    do i = 1, size(maps)
      expected = affine(1, 0, 0d0)
      do source_rank = first_rank, last_rank
        map = get_map(source_rank, i)
        expected = affine(map%scale * expected%scale, 0, map%scale * expected%shift + map%shift)
      end do
      if (maps(i)%scale /= expected%scale .or. maps(i)%shift /= expected%shift .or. maps(i)%label /= 7) &
        error stop description
    end do
  end subroutine
end module

program fortran
  use affine_maps
  implicit none
  type(affine), allocatable, asynchronous :: local_maps(:), result(:)
  type(MPI_Op) :: op
  type(MPI_Request) :: requests(2)
  type(MPI_Status) :: status
  integer :: rank, rank_count, previous, map_count, i, rank_sum
  logical :: any_is_last

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, rank_count)
  previous = mod(rank + rank_count - 1, rank_count)
  call MPI_Type_create_struct(2, [1, 1], [0_MPI_ADDRESS_KIND, 8_MPI_ADDRESS_KIND], &
                              [MPI_INTEGER, MPI_DOUBLE_PRECISION], affine_type)
  call MPI_Type_commit(affine_type)
  call MPI_Op_create(compose, .false., op)

  do map_count = 3, 40003, 20000
    local_maps = get_map(rank, [(i, i = 1, map_count)])
    result = [(affine(0, 7, 0d0), i = 1, map_count)]
    call MPI_Irecv(result, map_count, affine_type, MPI_ANY_SOURCE, map_count, MPI_COMM_WORLD, requests(1))
    call MPI_Isend(local_maps, map_count, affine_type, mod(rank + 1, rank_count), map_count, &
                   MPI_COMM_WORLD, requests(2))
    call MPI_Wait(requests(1), status)
    call MPI_Wait(requests(2), MPI_STATUS_IGNORE)
    if (status%MPI_SOURCE /= previous) error stop 'MPI_SOURCE is not the previous rank'
    call check_maps(result, previous, previous, 'wrong result of MPI_Irecv')
    call MPI_Allreduce(local_maps, result, map_count, affine_type, op, MPI_COMM_WORLD)
    call check_maps(result, 0, rank_count - 1, 'wrong result of MPI_Allreduce')
    call MPI_Iscan(local_maps, result, map_count, affine_type, op, MPI_COMM_WORLD, requests(1))
    call MPI_Wait(requests(1), MPI_STATUS_IGNORE)
    call check_maps(result, 0, rank, 'wrong result of MPI_Iscan')
  end do

  rank_sum = rank
  call MPI_Allreduce(MPI_IN_PLACE, rank_sum, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD)
  call MPI_Allreduce(rank == rank_count - 1, any_is_last, 1, MPI_LOGICAL, MPI_LOR, MPI_COMM_WORLD)
  if (rank_sum /= rank_count * (rank_count - 1) / 2 .or. .not. any_is_last) &
    error stop 'wrong result of MPI_SUM or MPI_LOR'
  call MPI_Op_free(op)
  call MPI_Type_free(affine_type)
  call MPI_Finalize()
end program
