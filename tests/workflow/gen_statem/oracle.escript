#!/usr/bin/env escript
%% Runs each program of a file on gen_statem, and prints a line of JSON with what it did.
%%
%% Time is virtual. A timeout of N seconds is given to gen_statem as N days, so it never fires by
%% itself. Tracing shows which timers gen_statem starts. When one is due and gen_statem has not
%% cancelled it, the driver stops it and sends the message that it would have sent.
-module(oracle).
-mode(compile).
-export([main/1, init/1, callback_mode/0, handle_event/4]).

-define(DAY, 86400000).

main([File]) ->
    {ok, Programs} = file:consult(File),
    erlang:trace_pattern({erlang, start_timer, '_'}, [{'_', [], [{return_trace}]}], [global]),
    erlang:trace(new_processes, true, [call]),
    lists:foreach(fun run/1, Programs).

%% The machine

callback_mode() -> [handle_event_function, state_enter].

init({Driver, Table, Limit, State, Timeout}) ->
    {ok, State, {Driver, Table, Limit, 0}, timeout(Timeout)}.

handle_event(enter, Previous, State, Data) ->
    handle(enter, Previous, State, Data, keep_state_and_data);
handle_event(state_timeout, _, State, Data) ->
    handle(timeout, none, State, Data, no_handler);
handle_event(internal, Seconds, _, _) ->
    {keep_state_and_data, timeout(Seconds)};
handle_event(cast, {Name, Number}, State, Data) ->
    handle(Name, Number, State, Data, {keep_state_and_data, [postpone]}).

handle(Event, Payload, State, {Driver, Table, Limit, Calls}, Otherwise) ->
    case [Answers || Key <- [State, any], {S, E, Answers} <- Table, S == Key, E == Event] of
        [] ->
            Otherwise;
        [Answers | _] ->
            Driver ! {called, io_lib:format("\"~w ~w ~w\"", [State, Event, Payload])},
            Data = {Driver, Table, Limit, Calls + 1},
            case lists:nth(Calls rem length(Answers) + 1, Answers) of
                _ when Calls >= Limit -> {stop, normal};
                stop -> {stop, normal};
                none -> {keep_state, Data};
                {same, Timeout} when Event == enter -> {keep_state, Data, timeout(Timeout)};
                {Next, Timeout} when Next == same; Next == State ->
                    {next_state, State, Data, restart(Timeout)};
                {Next, Timeout} -> {next_state, Next, Data, timeout(Timeout)}
            end
    end.

timeout(none) -> [];
timeout(Seconds) ->
    put(last_timeout, Seconds),
    [{state_timeout, Seconds * ?DAY, due}].

%% OTP 25 loses track of a timer that replaces a queued timeout of 0, and delivers it as a stray
%% message. So in that one case the old timeout is cancelled first, and the new one set straight after.
restart(Seconds) ->
    case get(last_timeout) of
        0 when is_integer(Seconds), Seconds > 0 ->
            [{state_timeout, cancel}, {next_event, internal, Seconds}];
        _ ->
            timeout(Seconds)
    end.

%% The driver. Its clock is {Now, Timers}.

run({Table, Limit, {State, Timeout}, Script}) ->
    {ok, Pid} = gen_statem:start(?MODULE, {self(), Table, Limit, State, Timeout}, []),
    lists:foldl(fun(Step, Clock) -> step(Pid, Step, Clock) end, settle(Pid, {0, []}), Script),
    Last = state_of(Pid),
    catch gen_statem:stop(Pid),
    io:format("[\"~w\", [~s]]~n", [Last, lists:join(",", calls())]).

step(Pid, {burst, Steps}, Clock) ->
    catch sys:suspend(Pid, infinity),
    Later = lists:foldl(fun(Step, Each) -> send(Pid, Step, Each) end, Clock, Steps),
    catch sys:resume(Pid, infinity),
    settle(Pid, Later);
step(Pid, Step, Clock) ->
    settle(Pid, send(Pid, Step, Clock)).

send(Pid, tick, {Now, Timers}) ->
    [Pid ! {timeout, Ref, Message}
     || {Due, Ref, Message} <- Timers, Due == Now + 1, erlang:cancel_timer(Ref) =/= false],
    {Now + 1, Timers};
send(Pid, Signal, Clock) ->
    gen_statem:cast(Pid, Signal),
    Clock.

settle(Pid, {Now, Timers}) ->
    state_of(Pid),
    Delivered = erlang:trace_delivered(all),
    receive {trace_delivered, all, Delivered} -> ok end,
    {Now, started(Pid, Now) ++ Timers}.

state_of(Pid) ->
    try sys:get_state(Pid, infinity) of
        {State, _} -> State
    catch
        exit:{Reason, _} when Reason == noproc; Reason == normal -> stopped
    end.

started(Pid, Now) ->
    receive
        {trace, Pid, call, {erlang, start_timer, [Time, _, Message | _]}} ->
            receive {trace, Pid, return_from, _, Ref} -> ok end,
            [{Now + Time div ?DAY, Ref, Message} | started(Pid, Now)]
    after 0 -> []
    end.

calls() ->
    receive {called, Call} -> [Call | calls()] after 0 -> [] end.
