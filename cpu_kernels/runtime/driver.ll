; Runs the kernels of a table, which driver.py describes.

%Job = type { ptr, ptr, i64, i64 }  ; kernel, arguments, shares, status

; run(table, (values, threads)) as a METH_FASTCALL function: the status as a Python int.
define ptr @run(ptr %self, ptr %args, i64 %nargs) nounwind {
entry:
  %table = call ptr @PyBytes_AsString(ptr %self)
  %tuple = load ptr, ptr %args
  %threads.at = getelementptr ptr, ptr %args, i64 1
  %threads.object = load ptr, ptr %threads.at
  %threads = call i64 @PyLong_AsLongLong(ptr %threads.object)
  %count = load i64, ptr %table
  %slots = add i64 %count, 1
  %values = alloca i64, i64 %slots
  %receiver = alloca ptr
  %kinds = getelementptr i64, ptr %table, i64 4
  br label %next
next:
  %n = phi i64 [0, %entry], [%n.after, %keep]
  %slot = getelementptr i64, ptr %values, i64 %n
  %kind.at = getelementptr i64, ptr %kinds, i64 %n
  %all = icmp eq i64 %n, %count
  br i1 %all, label %ready, label %fetch
fetch:
  %object = call ptr @PyTuple_GetItem(ptr %tuple, i64 %n)
  %absent = icmp eq ptr %object, null
  br i1 %absent, label %raise, label %read
read:
  %kind = load i64, ptr %kind.at
  switch i64 %kind, label %tensor [i64 113, label %int  i64 100, label %float]  ; "q" and "d"
tensor:
  store ptr %object, ptr %receiver
  %boxed = call ptr @PyObject_VectorcallMethod(ptr @data_ptr_name, ptr %receiver, i64 1, ptr null)
  %refused = icmp eq ptr %boxed, null
  br i1 %refused, label %raise, label %unbox
unbox:
  %address = call i64 @PyLong_AsLongLong(ptr %boxed)
  call void @Py_DecRef(ptr %boxed)
  br label %keep
int:
  %whole = call i64 @PyLong_AsLongLong(ptr %object)
  br label %number
float:
  %real = call double @PyFloat_AsDouble(ptr %object)
  %real.bits = bitcast double %real to i64
  br label %number
number:
  %bits = phi i64 [%whole, %int], [%real.bits, %float]
  %error = call ptr @PyErr_Occurred()
  %fine = icmp eq ptr %error, null
  br i1 %fine, label %keep, label %raise
keep:
  %word = phi i64 [%address, %unbox], [%bits, %number]
  store i64 %word, ptr %slot
  %n.after = add i64 %n, 1
  br label %next
ready:
  %python = call ptr @PyEval_SaveThread()
  %status = call i64 @with_arena(ptr %table, ptr %kind.at, ptr %values, ptr %slot, i64 %threads)
  call void @PyEval_RestoreThread(ptr %python)
  %result = call ptr @PyLong_FromLongLong(i64 %status)
  ret ptr %result
raise:
  ret ptr null
}

define internal i64 @with_arena(ptr %table, ptr %kernels, ptr %values, ptr %arena.slot, i64 %threads) nounwind {
entry:
  %most.at = getelementptr i64, ptr %table, i64 1
  %most = load i64, ptr %most.at
  %bytes.at = getelementptr i64, ptr %table, i64 2
  %bytes = load i64, ptr %bytes.at
  %count.at = getelementptr i64, ptr %table, i64 3
  %count = load i64, ptr %count.at
  %arguments = alloca i64, i64 %most
  %padded = add i64 %bytes, 63
  %small = icmp ule i64 %bytes, 32768  ; fits the stack of any thread
  br i1 %small, label %stack, label %heap
stack:
  %local = alloca i8, i64 %padded
  br label %start
heap:
  %block = call ptr @malloc(i64 %padded)
  %none = icmp eq ptr %block, null
  br i1 %none, label %exhausted, label %start
exhausted:
  ret i64 -1
start:
  %memory = phi ptr [%local, %stack], [%block, %heap]
  %owned = phi ptr [null, %stack], [%block, %heap]
  %low = ptrtoint ptr %memory to i64
  %high = add i64 %low, 63
  %arena = and i64 %high, -64
  store i64 %arena, ptr %arena.slot
  br label %next
next:
  %left = phi i64 [%count, %start], [%left.after, %launch]
  %row = phi ptr [%kernels, %start], [%pair, %launch]
  %status = phi i64 [0, %start], [%outcome, %launch]
  %finished = icmp eq i64 %left, 0
  %failed = icmp ne i64 %status, 0
  %over = or i1 %finished, %failed
  br i1 %over, label %done, label %kernel
kernel:
  %wanted.at = getelementptr i64, ptr %row, i64 2
  %wanted = load i64, ptr %wanted.at
  %pairs = getelementptr i64, ptr %row, i64 3
  br label %argument
argument:
  %n = phi i64 [0, %kernel], [%n.after, %copy]
  %pair = phi ptr [%pairs, %kernel], [%pair.after, %copy]
  %all = icmp eq i64 %n, %wanted
  br i1 %all, label %launch, label %copy
copy:
  %which = load i64, ptr %pair
  %offset.at = getelementptr i64, ptr %pair, i64 1
  %offset = load i64, ptr %offset.at
  %value.at = getelementptr i64, ptr %values, i64 %which
  %value = load i64, ptr %value.at
  %sum = add i64 %value, %offset
  %slot = getelementptr i64, ptr %arguments, i64 %n
  store i64 %sum, ptr %slot
  %n.after = add i64 %n, 1
  %pair.after = getelementptr i64, ptr %pair, i64 2
  br label %argument
launch:
  %outcome = call i64 @launch(ptr %row, ptr %arguments, i64 %threads)
  %left.after = sub i64 %left, 1
  br label %next
done:
  call void @free(ptr %owned)
  ret i64 %status
}

define internal i64 @launch(ptr %row, ptr %arguments, i64 %threads) nounwind {
entry:
  %job = alloca %Job
  %kernel = load ptr, ptr %row
  %count.at = getelementptr ptr, ptr %row, i64 1
  %count = load ptr, ptr %count.at
  %divisible = icmp ne ptr %count, null
  %several = icmp sgt i64 %threads, 1
  %possible = and i1 %divisible, %several
  br i1 %possible, label %weigh, label %alone
weigh:
  %shares = call i64 %count(ptr %arguments)
  %pays = icmp sgt i64 %shares, 1
  br i1 %pays, label %together, label %alone
alone:
  %status = call i64 %kernel(ptr %arguments, i64 0, i64 1)
  ret i64 %status
together:
  %job.1 = insertvalue %Job zeroinitializer, ptr %kernel, 0
  %job.2 = insertvalue %Job %job.1, ptr %arguments, 1
  %job.3 = insertvalue %Job %job.2, i64 %shares, 2
  store %Job %job.3, ptr %job
  ; The whole team starts even for fewer shares: libgomp ends the threads that a smaller one leaves out.
  %team = trunc i64 %threads to i32
  call void @GOMP_parallel(ptr @worker, ptr %job, i32 %team, i32 0)
  %ended = load %Job, ptr %job
  %faults = extractvalue %Job %ended, 3
  ret i64 %faults
}

define internal void @worker(ptr %job) nounwind {
entry:
  %kernel = load ptr, ptr %job
  %arguments.at = getelementptr %Job, ptr %job, i64 0, i32 1
  %arguments = load ptr, ptr %arguments.at
  %most.at = getelementptr %Job, ptr %job, i64 0, i32 2
  %most = load i64, ptr %most.at
  %team.32 = call i32 @omp_get_num_threads()
  %team = zext i32 %team.32 to i64
  %share.32 = call i32 @omp_get_thread_num()
  %share = zext i32 %share.32 to i64
  %shares = call i64 @llvm.smin.i64(i64 %most, i64 %team)
  %needed = icmp slt i64 %share, %shares
  br i1 %needed, label %work, label %done
work:
  %status = call i64 %kernel(ptr %arguments, i64 %share, i64 %shares)
  %fine = icmp eq i64 %status, 0
  br i1 %fine, label %done, label %report
report:
  %status.at = getelementptr %Job, ptr %job, i64 0, i32 3
  store atomic i64 %status, ptr %status.at monotonic, align 8
  br label %done
done:
  ret void
}

@data_ptr_name = external global i8
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyObject_VectorcallMethod(ptr, ptr, i64, ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare double @PyFloat_AsDouble(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyErr_Occurred()
declare void @Py_DecRef(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @malloc(i64)
declare void @free(ptr)
declare void @GOMP_parallel(ptr, ptr, i32, i32)
declare i32 @omp_get_num_threads()
declare i32 @omp_get_thread_num()
declare i64 @llvm.smin.i64(i64, i64)
